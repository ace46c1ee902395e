"""From a Dynamo graph to functional `torch` ops."""
