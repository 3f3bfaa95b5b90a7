"""Apps as graphs of bound deployments: declaring, building and running them."""
