"""Language models of the GPT-2 and Llama families, through the graph compiler."""
