"""Running a tool inside a transaction of the application's own database."""
