package vllmargs

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

type commandLine struct {
	options    []option
	positional []string
	// unknown lists the flags that neither Belay nor vLLM has.
	unknown []string
}

// scan reads the whole command line. It leaves out the flags that its error names.
func (c command) scan(args []string) (line commandLine, err error) {
	for len(args) > 0 {
		arg := args[0]
		args = args[1:]
		if arg == "--" {
			line.positional = append(line.positional, args...)
			break
		}
		spelling, value, attached := c.split(arg)
		if !isFlag(spelling) {
			line.positional = append(line.positional, arg)
			continue
		}
		o, negated, ok := c.lookUp(spelling)
		if !ok {
			if name := strings.ReplaceAll(spelling, "_", "-"); !slices.Contains(line.unknown, name) {
				line.unknown = append(line.unknown, name)
			}
			if !attached && len(args) > 0 && c.mayBeValue(args[0]) {
				args = args[1:]
			}
			continue
		}
		if attached {
			o.values = []string{value}
		}
		for len(args) > 0 && o.takes(args[0]) {
			o.values, args = append(o.values, args[0]), args[1:]
		}
		if problem := o.finish(negated); problem != nil {
			err = errors.Join(err, problem)
			continue
		}
		line.options = append(line.options, o)
	}
	return line, err
}

// mayBeValue reports whether a word after an unknown flag could be its value,
// which no error may show.
func (c command) mayBeValue(word string) bool {
	spelling, _, _ := c.split(word)
	_, _, known := c.lookUp(spelling)
	return !known && !strings.HasPrefix(word, "--")
}

// split parts a flag from a value in the same word, as in --port=80 and -O3.
func (c command) split(arg string) (spelling, value string, attached bool) {
	spelling, value, attached = strings.Cut(arg, "=")
	if _, _, known := c.lookUp(spelling); !known && len(arg) > 2 && c[arg[:2]].arity != noValue {
		return arg[:2], arg[2:], true
	}
	return spelling, value, attached
}

// isFlag tells a flag from a value such as "-1" or "- a list item".
func isFlag(word string) bool {
	name, _, _ := strings.Cut(word, "=")
	bare := strings.TrimPrefix(strings.TrimPrefix(name, "-"), "-")
	return bare != name && bare != "" && unicode.IsLetter(rune(bare[0])) && !strings.Contains(bare, " ")
}

// lookUp finds the flag in a spelling such as --no-enforce_eager or -cc.mode.
func (c command) lookUp(spelling string) (o option, negated, ok bool) {
	name, keys, dotted := strings.Cut(spelling, ".")
	name = strings.ReplaceAll(name, "_", "-")
	if o.spec, ok = c[name]; !ok && strings.HasPrefix(name, "--no-") {
		o.spec, ok = c["--"+strings.TrimPrefix(name, "--no-")]
		ok, negated = ok && o.arity == noValue, true
	}
	if dotted {
		o.keys, ok = strings.Split(keys, "."), ok && o.isJSON()
	}
	return o, negated, ok
}

// takes reports whether the next word is a value of o.
func (o option) takes(word string) bool {
	switch {
	case o.arity == noValue, word == "--":
		return false
	case len(o.values) == 0:
		return !isFlag(word) || !strings.HasPrefix(word, "--")
	default:
		return o.arity == manyValues && !isFlag(word)
	}
}

// finish checks that o has its values, and spells a switch's as true or false.
func (o *option) finish(negated bool) error {
	switch {
	case o.arity != noValue && len(o.values) == 0:
		return o.errorf("needs a value")
	case o.arity != noValue:
		return nil
	}
	on := true
	if len(o.values) > 0 {
		switch strings.ToLower(strings.Join(o.values, " ")) {
		case "true", "yes", "on", "1":
		case "false", "no", "off", "0":
			on = false
		default:
			return o.errorf("must be true or false")
		}
	}
	o.values = []string{strconv.FormatBool(on != negated)}
	return nil
}
