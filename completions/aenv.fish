# Completion for aenv in fish. The command itself knows its verbs, options and names.

function __aenv_complete
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -l program $words[1]
    set -e words[1]
    set -l lines ($program __complete $words "$current" 2>/dev/null)
    if test "$lines[1]" = :files
        __fish_complete_path "$current"
    else
        string join \n -- $lines
    end
end

complete -c aenv -f -a '(__aenv_complete)'
