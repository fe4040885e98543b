package chat

import (
	"regexp"
	"strconv"

	"github.com/ardanlabs/jinja"
)

var (
	percentPattern = regexp.MustCompile(`(?s)%-?.?`)
	bracePattern   = regexp.MustCompile(`\{\{|\}\}|\{[^{}]*\}`)
)

// expand replaces each match of pattern in format.
func (r *renderer) expand(format string, pattern *regexp.Regexp, field func(match string) string) value {
	if !r.spend(len(format), stepCost) {
		return jinja.Undefined()
	}
	return jinja.NewString(pattern.ReplaceAllStringFunc(format, field))
}

// percentFormat is Python's format % operand, for %s, %r and %d.
func (r *renderer) percentFormat(format string, operand value) value {
	rest := arguments{positional: []value{operand}}
	if operand.IsList() {
		rest.positional = operand.AsList().Items
	}
	return r.expand(format, percentPattern, func(match string) string {
		if match == "%%" {
			return "%"
		}
		if len(rest.positional) == 0 {
			r.fail("a format has more fields than arguments")
		}
		v := rest.at(0)
		rest = rest.from(1)
		switch match {
		case "%s":
			return r.str(v)
		case "%r":
			return r.repr(v)
		case "%d":
			return strconv.Itoa(r.integer(v, 0))
		}
		r.fail("the format %q is not supported", match)
		return ""
	})
}

// braceFormat is Python's str.format, for {}, {0} and {name}.
func (r *renderer) braceFormat(format string, a arguments) value {
	next := 0
	return r.expand(format, bracePattern, func(match string) string {
		if match == "{{" || match == "}}" {
			return match[:1]
		}
		name := match[1 : len(match)-1]
		v, found := a.keyword[name]
		if name == "" {
			name = strconv.Itoa(next)
			next++
		}
		if i, err := strconv.Atoi(name); err == nil && i >= 0 && i < len(a.positional) {
			v, found = a.at(i), true
		}
		if !found {
			r.fail("the format %.40q has no argument or is not supported", match)
		}
		return r.str(v)
	})
}

// strftime formats the local time in the C locale.
func (r *renderer) strftime(format string) value {
	now := r.now()
	layouts := map[string]string{
		"%Y": "2006", "%y": "06", "%m": "01", "%-m": "1", "%B": "January", "%b": "Jan",
		"%d": "02", "%-d": "2", "%e": "_2", "%j": "002", "%A": "Monday", "%a": "Mon",
		"%H": "15", "%I": "03", "%-I": "3", "%M": "04", "%S": "05", "%p": "PM",
		"%F": "2006-01-02", "%T": "15:04:05", "%X": "15:04:05", "%R": "15:04",
		"%D": "01/02/06", "%x": "01/02/06", "%c": "Mon Jan _2 15:04:05 2006",
		"%Z": "", "%z": "", // transformers' time has no zone
		"%%": "%",
	}
	return r.expand(format, percentPattern, func(match string) string {
		layout, ok := layouts[match]
		if !ok {
			r.fail("the time format %q is not supported", match)
		}
		return now.Format(layout)
	})
}
