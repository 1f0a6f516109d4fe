from examples.support_desk.shop import Database, Shop


def refunds(settings):
    rows = Database(settings.folder).query("SELECT shop, order_id, cents FROM refunds")
    return [tuple(row.values()) for row in rows]


def test_each_customer_reaches_only_their_own_orders_and_their_shops_articles(sign_in):
    ana, noor, stranger = sign_in("ana"), sign_in("noor"), sign_in("nobody")
    assert "Earbuds" in ana.say("Where is A1001?")
    assert "Helmet" in noor.say("Where is A1001?")
    assert "no order A1005" in ana.say("Where is A1005?")
    assert "no order A1005" in ana.say("Refund 10 for order A1005")
    assert "30 days" in ana.say('Returning "things" NEAR( me?')
    assert "14 days" in noor.say("Can I return something?")
    assert stranger.http.get("/assistant/calls").status_code == 401
    assert stranger.http.post("/webhook", json={"type": "call.waiting"}).status_code == 401
    assert stranger.http.get("/ticket-api/shops/x/tickets?customer=ana").status_code == 401


def test_a_small_refund_takes_support_and_is_paid_once(sign_in, settings):
    ana, li, other_shops_staff = sign_in("ana"), sign_in("li"), sign_in("omar")
    assert "waiting for approval" in ana.say("Refund 49.90 for order A1001")
    li.waits_to_see("Asked: Refund $49.90 for order A1001, for ana", page="/")
    (call,) = li.inbox()
    assert (ana.approve(call), other_shops_staff.approve(call)) == (403, 404)
    assert li.approve(call) == 200
    ana.waits_to_see("I have refunded $49.90")
    assert "already done" in ana.say("Refund 10 for order A1001")
    assert refunds(settings) == [("Acme Audio", "A1001", 4990)]


def test_a_large_refund_takes_finance_and_counts_towards_the_daily_cap(sign_in, settings):
    ana, li, finance = sign_in("ana"), sign_in("li"), sign_in("max")
    assert "cost only 240.00" in ana.say("Refund 241 for order A1002")
    ana.say("Refund 240 for order A1002")
    assert li.inbox() == []
    finance.approve(finance.inbox()[0])
    ana.waits_to_see("I have refunded $240.00")
    assert "over the daily limit" in ana.say("Refund 380 for order A1003")
    assert refunds(settings) == [("Acme Audio", "A1002", 24000)]


def test_a_payment_whose_reply_is_lost_is_found_and_not_made_again(sign_in, settings, monkeypatch):
    pay_back = Shop.pay_back

    def lose_the_reply(*arguments, **keywords):
        pay_back(*arguments, **keywords)
        raise ConnectionResetError

    monkeypatch.setattr(Shop, "pay_back", lose_the_reply)
    ana, li = sign_in("ana"), sign_in("li")
    ana.say("Refund 20 for order A1001")
    li.approve(li.inbox()[0])
    ana.waits_to_see("I have refunded $20.00")
    assert refunds(settings) == [("Acme Audio", "A1001", 2000)]


def test_an_exchange_is_made_whole_or_undone_whole(sign_in, settings):
    ana, ben, li = sign_in("ana"), sign_in("ben"), sign_in("li")
    ana.say("Exchange order A1001 for headphones")
    ben.say("Exchange order A1005 for a turntable")
    for call in li.inbox():
        li.approve(call)
    ana.waits_to_see("I have charged $190.10")
    ben.waits_to_see("you have not been charged. The carrier does not take a Turntable.")
    database = Database(settings.folder)
    assert database.query("SELECT cents FROM charges") == [{"cents": 19010}]
    spare = database.query("SELECT spare FROM stock WHERE shop = 'Acme Audio' ORDER BY item")
    assert spare == [{"spare": 4}, {"spare": 2}]


def test_a_customer_confirms_their_own_ticket(sign_in):
    ana, ben = sign_in("ana"), sign_in("ben")
    ana.say("Open a ticket: the box was damaged")
    assert "Ticket 1 is open" in ana.confirm(ana.inbox()[0])
    assert "the box was damaged" in ana.say("Show my tickets")
    assert "found nothing" in ben.say("Show my tickets")
