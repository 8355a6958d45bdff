"""The models, layers and calls that the scripts run."""
