"""Apps as graphs of bound deployments: declaring, building, running and drawing them."""
