package platform

import (
	"cmp"
	"fmt"
	"os"
	"strconv"

	"github.com/belay-engine/belay/plugin"
)

// CheckInvariance refuses a platform without [plugin.BatchInvariant] if vLLM's
// variable in the environment asks for that.
func (p *Plugin) CheckInvariance() error {
	const variable = "VLLM_BATCH_INVARIANT"
	if p.Description.Has(plugin.BatchInvariant) {
		return nil
	}
	value := os.Getenv(variable)
	if wanted, err := strconv.ParseBool(cmp.Or(value, "0")); err == nil && !wanted {
		return nil
	}
	return fmt.Errorf("%s is %q, but on the %s platform a request's results may vary with the rest of its batch. Unset it, or use --device cpu",
		variable, value, p.Description.Name)
}
