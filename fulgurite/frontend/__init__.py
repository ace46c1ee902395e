"""Calls Dynamo, and decides for each graph whether it runs compiled or in eager."""
