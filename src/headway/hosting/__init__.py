"""Models as deployments. Only this package imports both `deployments` and `engine`."""
