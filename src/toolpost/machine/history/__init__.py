"""A conversation's turns together: what is sent, shortened and erased."""
