"""`kl.compile` and `kl.profile`: a kernel or a model, compiled for one target and one set of shapes."""
