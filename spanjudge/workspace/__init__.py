"""The one service layer. The command line, the API, the pages and Python all call it, on a folder or on a server.

A `Workspace` has a service for each area, and each service is a class of typed methods in a module of its own. A method
marked `@operation` is also a route of the server and a call of the client, with no further code.
"""

from spanjudge.workspace.workspace import Workspace

__all__ = ["Workspace"]
