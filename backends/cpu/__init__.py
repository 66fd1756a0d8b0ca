"""`Ops` on our own C++ kernels. Their source is in kernels/."""
