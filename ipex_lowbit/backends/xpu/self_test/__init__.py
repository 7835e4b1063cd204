"""What each fast path is compared with before its first use, in the shapes and with the options of that use."""
