package plugin

import (
	"errors"
	"fmt"
)

// ErrRefused marks a call that was turned down as a whole: it changed nothing,
// and the worker stays usable. (If only a step's masks are refused, the step has
// run and waits to be sampled.) The mark crosses the process boundary. After any
// other error from a [Worker], the host takes the device to be in an unknown
// state and ends the plugin.
var ErrRefused = errors.New("refused")

// Refuse returns an error with the formatted text that matches [ErrRefused].
func Refuse(format string, args ...any) error {
	return refusal{fmt.Errorf(format, args...)}
}

type refusal struct{ error }

func (r refusal) Unwrap() []error { return []error{r.error, ErrRefused} }
