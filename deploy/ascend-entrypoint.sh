#!/bin/bash
# Runs belay in CANN's environment, which the plugin's process must start with.
load_cann() {
	for script in /usr/local/Ascend/cann/set_env.sh /usr/local/Ascend/ascend-toolkit/set_env.sh; do
		if [ -f "$script" ]; then
			. "$script"
			return
		fi
	done
}
load_cann # in a function, so that the script does not see belay's arguments
exec belay "$@"
