/* Under Wine, runs a script of Linux's, SCRIPT, with this program's name and arguments. The tests get their
 * compilers this way. Wine's pipes do not reach such a script, so it writes to a file that it is given. */
#include <stdio.h>
#include <stdlib.h>
#include <windows.h>

typedef LONG Spawn(char** arguments, int wait);

int main(int count, char** given) {
  char folder[MAX_PATH], output[MAX_PATH];
  if (!GetTempPathA(sizeof folder, folder) || !GetTempFileNameA(folder, "out", 0, output)) return 1;
  char** arguments = calloc(count + 3, sizeof *arguments);
  arguments[0] = SCRIPT;
  arguments[1] = output;
  memcpy(arguments + 2, given, count * sizeof *given);
  Spawn* spawn = (Spawn*)GetProcAddress(GetModuleHandleA("ntdll"), "__wine_unix_spawnvp");
  const LONG status = spawn(arguments, TRUE);
  FILE* file = fopen(output, "r");
  for (int byte; (byte = getc(file)) != EOF;) putchar(byte);
  fclose(file);
  remove(output);
  return status;
}
