# Completion for aenv in bash. The command itself knows its verbs, options and names.

_aenv() {
    local line=${COMP_LINE:0:COMP_POINT} current candidate
    local -a words
    # Split by hand, because bash also breaks words at the colons that names may hold.
    read -r -a words <<<"$line"
    [[ $line == *[[:space:]] ]] && words+=("")
    current=${words[${#words[@]} - 1]}
    COMPREPLY=()
    while IFS=$'\t' read -r candidate _; do
        if [[ $candidate == :files ]]; then
            compopt -o default 2>/dev/null
        else
            COMPREPLY+=("${candidate#"${current%"${current##*:}"}"}")
        fi
    done < <("$1" __complete "${words[@]:1}" 2>/dev/null)
}

complete -F _aenv aenv
