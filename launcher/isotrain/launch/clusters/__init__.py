"""The built-in clusters. They register in `isotrain.cluster`, as a third party's would."""
