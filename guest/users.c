#include "users.h"

#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "util.h"

enum { NAME, ID = 2, PRIMARY_GROUP = 3, MEMBERS = 3, HOME = 5, SHELL, FIELDS };

struct span {
    const char *at;
    size_t size;
};

static bool same(struct span a, struct span b)
{
    return a.size == b.size && memcmp(a.at, b.at, a.size) == 0;
}

static struct span span_of(const char *text)
{
    return (struct span){text, strlen(text)};
}

static void copy_span(char *to, size_t capacity, struct span span)
{
    size_t size = MIN(span.size, capacity - 1);
    memcpy(to, span.at, size);
    to[size] = 0;
}

/* Takes what comes before the next separator off the front of `rest`. */
static struct span split(struct span *rest, char separator)
{
    const char *end = memchr(rest->at, separator, rest->size);
    struct span first = {rest->at, end ? (size_t)(end - rest->at) : rest->size};
    size_t taken = first.size + (end != NULL);
    *rest = (struct span){rest->at + taken, rest->size - taken};
    return first;
}

static bool parse_id(struct span span, unsigned *id)
{
    uint64_t value = 0;
    for (size_t i = 0; i < span.size; i++) {
        if (span.at[i] < '0' || span.at[i] > '9')
            return false;
        if ((value = value * 10 + (uint64_t)(span.at[i] - '0')) >= UINT32_MAX)
            return false;
    }
    *id = (unsigned)value;
    return span.size > 0;
}

struct row {
    struct span fields[FIELDS];
    unsigned id;
};

static struct span rows_of(const char *table)
{
    static const char BOM[] = "\xef\xbb\xbf";
    if (!table)
        return span_of("");
    return span_of(strncmp(table, BOM, strlen(BOM)) == 0 ? table + strlen(BOM) : table);
}

static bool next_row(struct span *rows, struct row *row)
{
    while (rows->size > 0) {
        struct span line = split(rows, '\n');
        line = split(&line, '\r');
        for (size_t i = 0; i < FIELDS; i++)
            row->fields[i] = split(&line, ':');
        if (parse_id(row->fields[ID], &row->id) && row->fields[NAME].at[0] != '#')
            return true;
    }
    return false;
}

static bool find_id(const char *table, unsigned id, struct row *row)
{
    for (struct span rows = rows_of(table); next_row(&rows, row);)
        if (row->id == id)
            return true;
    return false;
}

/* Looks up a name or a number. A number, and root, are valid even without a row. */
static bool find(const char *table, struct span key, struct row *row)
{
    unsigned id = 0;
    if (key.size > 0 && !parse_id(key, &id)) {
        for (struct span rows = rows_of(table); next_row(&rows, row);)
            if (same(row->fields[NAME], key))
                return true;
        if (!same(key, span_of("root")))
            return false;
    }
    if (!find_id(table, id, row)) {
        for (size_t i = 0; i < FIELDS; i++)
            row->fields[i] = span_of(i == NAME && id == 0 ? "root" : "");
        row->id = id;
    }
    return true;
}

static bool resolve_account(struct span key, struct user *user)
{
    char *passwd = read_text(AT_FDCWD, "/etc/passwd");
    struct row row;
    bool found = find(passwd, key, &row);
    if (found) {
        user->uid = row.id;
        if (!parse_id(row.fields[PRIMARY_GROUP], &user->gid))
            user->gid = 0;
        copy_span(user->name, sizeof user->name, row.fields[NAME]);
        copy_span(user->home, sizeof user->home, row.fields[HOME].size ? row.fields[HOME] : span_of("/"));
        copy_span(user->shell, sizeof user->shell,
                  row.fields[SHELL].size ? row.fields[SHELL] : span_of("/bin/sh"));
    }
    free(passwd);
    return found;
}

static void add_memberships(const char *table, struct user *user)
{
    struct row row;
    for (struct span rows = rows_of(table); user->group_count < MAX_GROUPS && next_row(&rows, &row);) {
        bool member = false;
        while (row.fields[MEMBERS].size > 0)
            member |= same(split(&row.fields[MEMBERS], ','), span_of(user->name));
        if (member && row.id != user->gid)
            user->groups[user->group_count++] = row.id;
    }
}

bool user_resolve(const char *spec, struct user *user)
{
    struct span group = span_of(spec);
    if (!resolve_account(split(&group, ':'), user))
        return false;
    char *table = read_text(AT_FDCWD, "/etc/group");
    struct row row = {.id = user->gid};
    bool found = group.size == 0 || find(table, group, &row);
    user->groups[0] = user->gid = row.id;
    user->group_count = 1;
    if (group.size == 0 && *user->name)
        add_memberships(table, user);
    free(table);
    return found;
}

void name_of_id(const char *table, unsigned id, char name[NAME_SIZE])
{
    struct row row;
    if (find_id(table, id, &row))
        copy_span(name, NAME_SIZE, row.fields[NAME]);
    else if (id == 0)
        strcpy(name, "root");
    else
        snprintf(name, NAME_SIZE, "%u", id);
}
