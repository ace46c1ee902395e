"""Records a graph with tensor subclasses as ops on their leaves."""
