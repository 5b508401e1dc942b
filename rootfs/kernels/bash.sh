# Makes an interactive bash a kernel; agent/interpreter/kernel.py describes the channel, which is standard input.
# An interactive shell is the only one that an interrupt takes back to its prompt with its variables kept.
exec 2>&3 3>&-
unset FUMEHOOD_KERNEL HISTFILE PROMPT_COMMAND
set +o history +o histexpand
PS1= PS2= _fumehood_running=

_fumehood_begin() {
    _fumehood_running=yes
    printf '\n' >&0
}

_fumehood_finish() {
    local status=$?
    PS1=  # Activating a virtual environment sets it.
    if [ -n "$_fumehood_running" ]; then
        _fumehood_running=
        if [ $status != 0 ]; then
            printf '{"type": "error", "name": "ExitCode", "value": "%d", "traceback": ""}\n' $status >&0
        fi
        printf '\0' >&0
    fi
}

declare -gr PROMPT_COMMAND=_fumehood_finish
