// Prints the first register of the BAR that its argument names.
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

int main(int count, char **arguments) {
    int file = count == 2 ? open(arguments[1], O_RDONLY) : -1;
    volatile unsigned *bar = mmap(NULL, 4096, PROT_READ, MAP_SHARED, file, 0);
    if (bar == MAP_FAILED) {
        perror("register");
        return 1;
    }
    printf("0x%08x\n", *bar);
    return 0;
}
