"""An output layer with its loss: a step in the product, and passes over the rows."""
