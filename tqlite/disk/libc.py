"""Calls of the C library that Python lacks, or offers in a way that does not serve."""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_ssize_t, c_ulong, c_void_p
from typing import Any

_library = ctypes.CDLL(None, use_errno=True)
_keeping_the_gil = ctypes.PyDLL(None)


def _function(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    """None where the platform has none of that name."""
    function = getattr(library, name, None)
    if function:
        function.restype, function.argtypes = result, arguments
    return function


# `mmap.mmap` holds a descriptor for each mapping before Python 3.13; the C call holds none.
mmap = _function(_library, "mmap", c_ssize_t, c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
munmap = _function(_library, "munmap", c_int, c_void_p, c_size_t)
mremap = _function(_library, "mremap", c_ssize_t, c_void_p, c_size_t, c_size_t, c_int, c_void_p)
madvise = _function(_library, "madvise", c_int, c_void_p, c_size_t, c_int)
malloc_trim = _function(_library, "malloc_trim", c_int, c_size_t)
sync_file_range = _function(_library, "sync_file_range", c_int, c_int, c_int64, c_int64, c_int)
# conda's Python is built against an old glibc, and so has no `os.memfd_create`.
memfd_create = _function(_library, "memfd_create", c_int, c_char_p, c_int)
memcmp = _function(_library, "memcmp", c_int, c_void_p, c_void_p, c_size_t)
fdopen = _function(_library, "fdopen", c_void_p, c_int, c_char_p)
fputc = _function(_library, "fputc", c_int, c_int, c_void_p)
on_exit = _function(_library, "on_exit", c_int, c_void_p, c_void_p)
process_vm_writev = _function(
    _library, "process_vm_writev", c_ssize_t, c_int, c_char_p, c_ulong, c_char_p, c_ulong, c_ulong
)
pread_keeping_the_gil = _function(
    _keeping_the_gil, "pread", c_ssize_t, c_int, c_char_p, c_size_t, c_int64
)
