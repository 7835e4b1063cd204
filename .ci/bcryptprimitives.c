// Wheels built with Rust import this function of Windows 10, which Wine 8 lacks.
#include <windows.h>

BOOLEAN NTAPI SystemFunction036(void* buffer, ULONG size);

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* buffer, SIZE_T size) { return SystemFunction036(buffer, size); }
