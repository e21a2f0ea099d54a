/* Runs a plugin over some files:  mapreduce_job PLUGIN OUTPUT FILE... */
#include <stdio.h>
#include <yfs.h>

static bool remember(void *latest, const yfs_mr_progress *progress) {
    *(yfs_mr_progress *)latest = *progress;
    return true;
}

int main(int argc, char **argv) {
    if (argc < 4)
        return 2;
    char app[4200], output[4200];
    snprintf(app, sizeof app, "app=%s", argv[1]);
    snprintf(output, sizeof output, "output=%s", argv[2]);
    const char *settings[] = {app, output, "workers=2", "overwrite"};

    yfs_mr_progress totals;
    if (yfs_mr_run(settings, 4, (const char *const *)argv + 3, argc - 3, remember, &totals) != YFS_OK) {
        fprintf(stderr, "%s\n", yfs_last_error());
        return 1;
    }
    printf("%llu lines\n", (unsigned long long)totals.output_records);
    return 0;
}
