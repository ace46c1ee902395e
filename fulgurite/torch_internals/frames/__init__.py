"""What Dynamo has made of a frame, in a form that another process can check and use."""
