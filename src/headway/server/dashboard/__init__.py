"""`/dashboard`: a page of plain files, and the data that it asks for once a second."""

from headway.server.dashboard.routes import dashboard_routes

__all__ = ["dashboard_routes"]
