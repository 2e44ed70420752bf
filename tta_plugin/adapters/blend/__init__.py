"""The members of the default blend, and the network that can join them."""
