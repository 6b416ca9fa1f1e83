/* The board that the static library runs on: a console and a way to stop. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

bool firmware_main(void);

void board_put(unsigned char byte) { putchar(byte); }

void board_halt(void) { exit(EXIT_FAILURE); }

int main(void) { return firmware_main() ? EXIT_SUCCESS : EXIT_FAILURE; }
