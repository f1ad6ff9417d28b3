/* Usage: stranger GPU BYTES. Prints "ready" once it holds them, and ends with its input. */
#include <stdio.h>
#include <stdlib.h>

#include "errors.h"

int main(int argc, char **argv) {
    struct account *account = account_default();
    enum status status = INVALID_VALUE;
    if (account && argc == 3) status = account_join(account, atoi(argv[1]), atoll(argv[2]));
    puts(status == OK ? "ready" : find_error(status)->text);
    fflush(stdout);
    while (status == OK && getchar() != EOF) {}
    return status;
}
