package nn

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/belay-engine/belay/internal/configjson"
)

// ReadConfig sets the keys that a config.json has over the defaults in the struct that
// into points to. It is [json.Unmarshal], except that an int takes 20.0 as Python does,
// and that errors are in the file's terms.
func ReadConfig(config []byte, into any) error { return configjson.Unmarshal(config, into) }

// Require refuses a config.json that gives one of the keys another value, unless that is
// null. It is for the settings that would change a model's formula.
func Require(config []byte, fixed map[string]any) error {
	var given map[string]any
	if err := ReadConfig(config, &given); err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(fixed)) {
		// In JSON, numbers of any type look the same.
		got, _ := json.Marshal(given[key])
		want, _ := json.Marshal(fixed[key])
		if given[key] != nil && string(got) != string(want) {
			return fmt.Errorf("%s %s is not supported in this architecture, only %s", key, got, want)
		}
	}
	return nil
}
