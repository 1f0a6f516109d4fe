"""The run as a pure state machine: `state = fold(events)`, and `decide(state)` names the next step. No I/O."""
