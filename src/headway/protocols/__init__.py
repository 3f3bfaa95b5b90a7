"""Wire formats, to and from the engines' request types. Nothing here knows of HTTP."""
