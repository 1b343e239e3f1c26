/* Arm's MPS2 board with the AN500 image has far more RAM. The linker and the stack get only this much. */
MEMORY
{
  FLASH : ORIGIN = 0x00000000, LENGTH = 1M
  RAM : ORIGIN = 0x20000000, LENGTH = 128K
}
