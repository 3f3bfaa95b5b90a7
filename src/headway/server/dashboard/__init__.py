"""`/dashboard`: a page of static files, and the data that it polls once a second."""
