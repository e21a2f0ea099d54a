/* PostgreSQL's advisory locks through libpq, as prepared statements in binary format.
   The address is a port, or a socket's directory, a colon and a port. */
#include <endian.h>
#include <libpq-fe.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { BINARY = 1 };

static PGresult *checked(PGconn *connection, PGresult *result, ExecStatusType expected) {
    if (PQresultStatus(result) != expected) errx(1, "postgres: %s", PQerrorMessage(connection));
    return result;
}

static void prepare(PGconn *connection, const char *name, const char *query) {
    PQclear(checked(connection, PQprepare(connection, name, query, 1, NULL), PGRES_COMMAND_OK));
}

static PGresult *execute(PGconn *connection, const char *name, uint64_t lock) {
    uint64_t key = htobe64(lock);
    const char *value = (const char *)&key;
    int length = sizeof key, format = BINARY;
    return checked(connection, PQexecPrepared(connection, name, 1, &value, &length, &format, BINARY), PGRES_TUPLES_OK);
}

client *connect_client(const char *address, long unused) {
    const char *colon = strrchr(address, ':');
    char *host = colon ? strndup(address, colon - address) : strdup("127.0.0.1");
    PGconn *connection = PQsetdbLogin(host, colon ? colon + 1 : address, NULL, NULL, "postgres", "bench", NULL);
    free(host);
    (void)unused;
    if (PQstatus(connection) != CONNECTION_OK) errx(1, "postgres: %s", PQerrorMessage(connection));
    prepare(connection, "acquire", "SELECT pg_advisory_lock($1::bigint)");
    prepare(connection, "release", "SELECT pg_advisory_unlock($1::bigint)");
    return (client *)connection;
}

void acquire(client *self, uint64_t lock) { PQclear(execute((PGconn *)self, "acquire", lock)); }

void release(client *self, uint64_t lock) {
    PGresult *result = execute((PGconn *)self, "release", lock);
    if (!*PQgetvalue(result, 0, 0)) errx(1, "postgres: the lock was not ours to release");
    PQclear(result);
}

void close_client(client *self) { PQfinish((PGconn *)self); }
