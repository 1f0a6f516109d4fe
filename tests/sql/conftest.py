import pytest
import sqlalchemy

from apps.ledger import TABLE
from support.mariadb import mariadb


@pytest.fixture(scope="session")
def new_mariadb():
    with mariadb() as database:
        yield database


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def url(request, tmp_path):
    if request.param == "mariadb":
        return request.getfixturevalue("new_mariadb")()
    if request.param == "postgresql":
        address = request.getfixturevalue("postgres").database(migrated=False)
        return address.replace("postgresql://", "postgresql+psycopg://")
    return f"sqlite:///{tmp_path}/shop.db?timeout=1"


@pytest.fixture
def database(url):
    engine = sqlalchemy.create_engine(url)
    with engine.begin() as connection:
        connection.exec_driver_sql(TABLE)
    yield engine
    engine.dispose()


@pytest.fixture
def column(database):
    def column(sql="SELECT ref FROM refunds ORDER BY ref"):
        with database.begin() as connection:
            result = connection.exec_driver_sql(sql)
            return result.scalars().all() if result.returns_rows else None

    return column
