package batch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// ErrOtherModel means that an output cannot be resumed, because its answers came
// from another model, or from the same one under other settings.
var ErrOtherModel = errors.New("cannot resume with another model or other settings")

// origin is what a line of the output shows of the model that answered it.
type origin struct {
	number   int
	model    string // empty in a line with an error
	settings map[string]string
}

// noteOrigin records the origin of the output's next line, if it is a new one.
func (j *Job) noteOrigin(r result) {
	o := origin{j.counts.Done + 1, gjson.GetBytes(r.Response.Body, "model").Str, r.Settings}
	same := func(seen origin) bool { return seen.model == o.model && maps.Equal(seen.settings, o.settings) }
	if !slices.ContainsFunc(j.origins, same) {
		j.origins = append(j.origins, o)
	}
}

// checkOrigins returns an error if the kept answers are not from the present
// model. Settings are the better evidence: a name changes when a folder moves,
// and stays when its weights are replaced.
func (j *Job) checkOrigins(ctx context.Context, handler http.Handler, settings map[string]string) error {
	for _, o := range j.origins {
		var problem string
		switch {
		case len(o.settings) > 0 && len(settings) > 0:
			if changes := differences(o.settings, settings); len(changes) > 0 {
				problem = fmt.Sprintf("was answered with %s; go back to those", strings.Join(changes, ", "))
			}
		case o.model != "":
			if names := modelNames(ctx, handler); len(names) > 0 && !slices.Contains(names, o.model) {
				problem = fmt.Sprintf("was answered by %q, not by %q; if that is the same model, give its former name with --served-model-name", o.model, names[0])
			}
		}
		if problem != "" {
			return fmt.Errorf("%w: line %d of %s %s, or choose another output", ErrOtherModel, o.number, j.out.file.Name(), problem)
		}
	}
	return nil
}

// differences describes each setting that has changed.
func differences(then, now map[string]string) (changes []string) {
	all := maps.Clone(then)
	maps.Copy(all, now)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		switch {
		case then[name] == now[name]:
		case then[name] == "":
			changes = append(changes, fmt.Sprintf("no %s (now %s)", name, now[name]))
		case now[name] == "":
			changes = append(changes, fmt.Sprintf("%s %s (now not set)", name, then[name]))
		default:
			changes = append(changes, fmt.Sprintf("%s %s (now %s)", name, then[name], now[name]))
		}
	}
	return changes
}

// modelNames returns the models that the handler lists, if it has that route.
func modelNames(ctx context.Context, handler http.Handler) (names []string) {
	var list struct{ Data []struct{ ID string } }
	reply, err := serve(ctx, handler, http.MethodGet, "/v1/models", nil)
	if err != nil || reply.status != http.StatusOK || json.Unmarshal(reply.body.Bytes(), &list) != nil {
		return nil
	}
	for _, model := range list.Data {
		names = append(names, model.ID)
	}
	return names
}
