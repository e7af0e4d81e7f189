"""Every primitive, and all else that touches the internals of JAX: the place to look after a JAX release."""
