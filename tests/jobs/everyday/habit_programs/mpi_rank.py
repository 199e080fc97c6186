"""A rank of MPICH, whose library is the argument. The ranks hold their memory at the same time."""

import ctypes
import sys

import probe

MPI_COMM_WORLD = 0x44000000

mpi, size = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL), ctypes.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_size(MPI_COMM_WORLD, ctypes.byref(size))
sys.stdout.write(f"one of {size.value} ranks\n{probe.probe()}")
sys.stdout.flush()
mpi.MPI_Barrier(MPI_COMM_WORLD)
mpi.MPI_Finalize()
