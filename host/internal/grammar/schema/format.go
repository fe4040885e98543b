package schema

import (
	"fmt"
	"strings"

	"github.com/belay-engine/belay/host/internal/grammar/dfa"
)

// format is the part of a string format on which validators agree.
type format struct {
	expr, except string
	maxLength    int32
}

const (
	year     = `([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])`
	byFour   = `(0[48]|[2468][048]|[13579][26])`
	monthDay = `((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)`
	date     = `(` + year + `-` + monthDay + `|(\d\d` + byFour + `|` + byFour + `00)-02-29)`
	hourMin  = `([01]\d|2[0-3]):[0-5]\d`
	clock    = hourMin + `:[0-5]\d(\.\d{1,9})?(Z|[+-]` + hourMin + `)`

	// RFC 3339 lets a duration leave out units at either end, but not in the middle.
	amount       = `\d{1,6}`
	durationDate = `(` + amount + `Y(` + amount + `M(` + amount + `D)?)?|` + amount + `M(` + amount + `D)?|` + amount + `D)`
	durationTime = `T(` + amount + `H(` + amount + `M(` + amount + `S)?)?|` + amount + `M(` + amount + `S)?|` + amount + `S)`

	hexDigit = `[0-9a-fA-F]`
	octet    = `(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`
	ipv4     = octet + `(\.` + octet + `){3}`

	label = `[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?`
	// reservedLabel has hyphens third and fourth. It would have to be valid Punycode.
	reservedLabel = `(.*\.)?[^.]{2}--.*`
	emailAtom     = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"

	userChar = `([\w.~!$&'()*+,;=:-]|%` + hexDigit + `{2})`
	pathChar = `(` + userChar + `|@)`
	segments = `(/` + pathChar + `*)*`
	uriTail  = `(\?(` + pathChar + `|[/?])*)?(#(` + pathChar + `|[/?])*)?`
	// The first segment of a relative path has no colon, which would end a scheme.
	relativePath = `((//[\w.~-]+|/` + pathChar + `+|([\w.~!$&'()*+,;=@-]|%` + hexDigit + `{2})+)` + segments + `|/)?`
	variables    = `\{[+.;&]?\w+\*?(,\w+\*?)*\}`
	template     = `([\w.~!$&()*+,;=:@/?-]|` + variables + `)*`
	jsonPointer  = `(/([^/~]|~[01])*)*`

	// A regex has the plain constructs that all dialects share, in at most one level of groups.
	regexEscape = `\\[dDwWsSnrt.*+?()\[\]{}|^$/\\]`
	regexClass  = `\[\^?(a-z|a-f|A-Z|A-F|0-9|1-9|[\w .,:;@#%+*/=!?]|` + regexEscape + `)+(\\-)?\]`
	regexRepeat = `([*+?]\??|\{\d\d?,?\}|\{([01],[1-9]|2,[2-9]|3,[3-9]|[45],[5-9]|\d,[1-9]\d)\})?`
	regexTerm   = `[|^$]|([\w .,:;@#%&/=!<>'"~-]|` + regexEscape + `|` + regexClass + `)` + regexRepeat
)

func formatNamed(name string) (f format, known bool) {
	switch name {
	case "date":
		f.expr = date
	case "time":
		f.expr = clock
	case "date-time":
		f.expr = date + `T` + clock
	case "duration":
		f.expr = `P(` + durationDate + `(` + durationTime + `)?|` + durationTime + `|` + amount + `W)`
	case "uuid":
		f.expr = uuid(hexDigit, hexDigit)
	case "uuid1", "uuid3", "uuid4", "uuid5", "uuid6", "uuid7", "uuid8": // Pydantic's
		f.expr = uuid(name[len("uuid"):], `[89abAB]`)
	case "ipv4":
		f.expr = ipv4
	case "ipv6":
		f.expr = ipv6()
	case "hostname", "idn-hostname":
		f = format{label + `(\.` + label + `)*`, reservedLabel, 253}
	case "email", "idn-email":
		f = format{emailAtom + `(\.` + emailAtom + `)*@(` + label + `\.)+[a-zA-Z]{2,63}`, `[^@]{65}.*|.*@` + reservedLabel, 254}
	case "uri", "iri":
		f.expr = uri()
	case "uri-reference", "iri-reference":
		f.expr = uri() + `|` + relativePath + uriTail
	case "uri-template":
		f.expr = `([a-zA-Z][a-zA-Z0-9+.-]{0,31}://[\w.-]+(:\d{1,5})?(/` + template + `)?|(/?([\w.~-]|` + variables + `)+(/` + template + `)?|/)?)`
	case "json-pointer":
		f.expr = jsonPointer
	case "relative-json-pointer":
		f.expr = `(0|[1-9]\d{0,8})(#|` + jsonPointer + `)`
	case "semver": // It is outside the standard, but some validators check it.
		const number, tag = `(0|[1-9]\d{0,8})`, `((0|[1-9]\d{0,8})|\d*[a-zA-Z][a-zA-Z0-9-]*)`
		f.expr = number + `\.` + number + `\.` + number + `(-` + tag + `(\.` + tag + `)*)?(\+[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)*)?`
	case "regex":
		f.expr = `(` + regexTerm + `|\((\?:)?(` + regexTerm + `)*\)` + regexRepeat + `)*`
	}
	return f, f.expr != ""
}

func uri() string {
	authority := `(` + userChar + `+@)?([\w.~-]+|\[` + ipv6() + `\])(:\d{1,5})?`
	return `[a-zA-Z][a-zA-Z0-9+.-]{0,31}:(//` + authority + segments + `|/?` + pathChar + `+` + segments + `)` + uriTail
}

func (f format) automaton(budget *dfa.Budget) (*dfa.DFA, error) {
	d, err := dfa.Regex(budget, f.expr)
	if err != nil || f.except == "" {
		return d, err
	}
	except, err := dfa.Regex(budget, f.except)
	if err != nil {
		return nil, err
	}
	return dfa.Subtract(budget, d, except)
}

func uuid(version, variant string) string {
	return fmt.Sprintf(`%[1]s{8}-%[1]s{4}-%[2]s%[1]s{3}-%[3]s%[1]s{3}-%[1]s{12}`, hexDigit, version, variant)
}

// ipv6 has eight groups, or at most seven around "::". An IPv4 address may be the last two.
func ipv6() string {
	const group = hexDigit + `{1,4}`
	forms := []string{`(` + group + `:){6}(` + group + `:` + group + `|` + ipv4 + `)`}
	for before := range 8 {
		form := `::`
		if before > 0 {
			form = fmt.Sprintf(`(%s:){%d}:`, group, before)
		}
		if after := 7 - before; after == 1 {
			form += `(` + group + `)?`
		} else if after > 1 {
			form += fmt.Sprintf(`((%[1]s:){0,%[2]d}(%[1]s(:%[1]s)?|%[3]s))?`, group, after-2, ipv4)
		}
		forms = append(forms, form)
	}
	return `(` + strings.Join(forms, `|`) + `)`
}
