"""`grouped_matmul`: one product for each group of rows, of columns or of K."""
