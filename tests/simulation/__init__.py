"""A deterministic simulation: the real engine and the real SQL, in a world that one seed decides.

scheduler   the virtual clock, and an event loop for each process
faults      what can go wrong where, and how often under this seed
processes   a process, its link to the store, its heartbeat and its worker
shop        the agent and its tools, in each of its versions
changes     deploys, restores, migrations, purges and the stop switch
bank        the outside ledger that the tools act on
database    the shop's own database, which keeps receipts
model       the model, which also checks each history that it is sent
people      customers and staff, who keep their own notes of what they were told
oracle      the promises, checked against the ledger and those notes
world       one seed from start to end
bugs        faults of toolpost's own that can be put in, to show that the oracle finds them
"""
