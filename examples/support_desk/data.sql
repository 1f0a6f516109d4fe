CREATE TABLE people (
    id TEXT PRIMARY KEY, name TEXT NOT NULL, shop TEXT NOT NULL, role TEXT NOT NULL
);
CREATE TABLE orders (
    shop TEXT, id TEXT, customer TEXT NOT NULL, item TEXT NOT NULL, cents INTEGER NOT NULL,
    status TEXT NOT NULL, PRIMARY KEY (shop, id)
);
CREATE TABLE refunds (
    reference TEXT PRIMARY KEY, shop TEXT NOT NULL, order_id TEXT NOT NULL, cents INTEGER NOT NULL
);
CREATE TABLE stock (
    shop TEXT, item TEXT, cents INTEGER NOT NULL, spare INTEGER NOT NULL, PRIMARY KEY (shop, item)
);
CREATE TABLE charges (reference TEXT PRIMARY KEY, shop TEXT NOT NULL, cents INTEGER NOT NULL);
CREATE TABLE tickets (
    id INTEGER PRIMARY KEY, shop TEXT NOT NULL, customer TEXT NOT NULL, title TEXT NOT NULL
);
CREATE TABLE alerts (id TEXT PRIMARY KEY, shop TEXT NOT NULL, text TEXT NOT NULL);
CREATE VIRTUAL TABLE articles USING fts5(shop UNINDEXED, title, body, tokenize = 'porter');

INSERT INTO people VALUES
    ('ana', 'Ana', 'Acme Audio', 'customer'),
    ('ben', 'Ben', 'Acme Audio', 'customer'),
    ('li', 'Li', 'Acme Audio', 'support'),
    ('max', 'Max', 'Acme Audio', 'finance'),
    ('noor', 'Noor', 'Bolt Bikes', 'customer'),
    ('omar', 'Omar', 'Bolt Bikes', 'support'),
    ('pia', 'Pia', 'Bolt Bikes', 'finance');

-- Both shops have an order A1001, and they are different orders.
INSERT INTO orders VALUES
    ('Acme Audio', 'A1001', 'ana', 'Earbuds', 4990, 'delivered'),
    ('Acme Audio', 'A1002', 'ana', 'Headphones', 24000, 'delivered'),
    ('Acme Audio', 'A1003', 'ana', 'Turntable', 38000, 'delivered'),
    ('Acme Audio', 'A1004', 'ana', 'Speaker cable', 1500, 'on its way'),
    ('Acme Audio', 'A1005', 'ben', 'Amplifier', 32000, 'delivered'),
    ('Bolt Bikes', 'A1001', 'noor', 'Helmet', 6500, 'delivered'),
    ('Bolt Bikes', 'A1002', 'noor', 'Wheel', 18000, 'on its way');

INSERT INTO stock VALUES
    ('Acme Audio', 'Headphones', 24000, 5),
    ('Acme Audio', 'Turntable', 38000, 2),
    ('Bolt Bikes', 'Wheel', 18000, 4);

INSERT INTO articles VALUES
    ('Acme Audio', 'Returns', 'You can return any delivered item within 30 days for a refund.'),
    ('Acme Audio', 'Shipping', 'Orders ship within two working days, free above 50 dollars.'),
    ('Acme Audio', 'Warranty', 'Headphones and amplifiers have a warranty of two years.'),
    ('Bolt Bikes', 'Returns', 'You can return unused parts within 14 days for a refund.'),
    ('Bolt Bikes', 'Repairs', 'Our workshop repairs a bike within a week. Open a ticket to book.');
