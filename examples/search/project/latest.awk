# Reads lines of "PACKAGE VERSION" and prints each package's latest version, by the rules of SemVer 2.0.

function parse(version, parts,    dash) {
    sub(/^v/, "", version)
    dash = index(version, "-")
    split(dash ? substr(version, 1, dash - 1) : version, parts, ".")
    parts["pre"] = dash ? substr(version, dash + 1) : ""
}

function compare(left, right,    a, b, i) {
    parse(left, a)
    parse(right, b)
    for (i = 1; i <= 3; i++)
        if (a[i] "" != b[i] "")
            return a[i] "" < b[i] "" ? -1 : 1
    if (a["pre"] == b["pre"])
        return 0
    return a["pre"] < b["pre"] ? -1 : 1
}

!($1 in latest) || compare($2, latest[$1]) > 0 { latest[$1] = $2 }

END { for (name in latest) print name, latest[name] }
