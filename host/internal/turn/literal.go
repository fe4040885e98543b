package turn

import (
	"fmt"
	"strconv"
	"strings"
)

// literal reads a value in JSON or in Python's notation, and passes it to sink as
// JSON while it is written. Valid JSON passes unchanged. It mends what models get
// wrong, such as a raw newline in a string or a comma before a bracket, but does not
// judge the result. It reports false if the value breaks off, at the end of the
// reply or at a character that may begin a tag.
func (s *scanner) literal(sink func(string)) bool {
	for depth := 0; ; {
		gap := ""
		if depth > 0 {
			gap = s.span(func(c byte) bool { return c == ',' || isIn(space, c) })
		}
		if !s.has(1) {
			sink(gap)
			return false
		}
		c := s.buffer[s.at]
		if isIn("}])", c) {
			gap = strings.Replace(gap, ",", "", 1)
		}
		switch sink(gap); {
		case c == '"' || c == '\'':
			if !s.quoted(sink) {
				return false
			}
		case isIn("{[(", c), depth > 0 && isIn("}]):", c):
			sink(string("{[[}]]:"[strings.IndexByte("{[(}]):", c)]))
			if s.at++; isIn("{[(", c) {
				depth++
			} else if c != ':' {
				depth--
			}
		case isWordByte(c):
			sink(jsonWord(s.span(isWordByte)))
		default:
			return false
		}
		if depth == 0 {
			return true
		}
	}
}

// quoted reads a string in any of Python's quotes.
func (s *scanner) quoted(sink func(string)) bool {
	quote := s.accept(`"""`, `'''`, `"`, `'`)
	sink(`"`)
	for {
		tag := s.until(func(text string) { sink(escape(text)) }, quote, `\`)
		switch s.accept(tag); tag {
		case "":
			return false
		case quote:
			sink(`"`)
			return true
		}
		sink(s.escaped())
	}
}

// escaped reads what follows a backslash, and returns JSON's spelling of it. As in
// Python, a backslash that begins no escape stands for itself.
func (s *scanner) escaped() string {
	if c := s.accept(`"`, `\`, "/", "b", "f", "n", "r", "t"); c != "" {
		return `\` + c
	}
	spelling := `\\`
	s.try(func() bool {
		letter := s.accept("'", "x", "u", "U")
		digits := map[string]int{"x": 2, "u": 4, "U": 8}[letter]
		if letter == "'" {
			spelling = letter
			return true
		} else if letter == "" || !s.has(digits) {
			return false
		}
		hex := string(s.buffer[s.at : s.at+digits])
		code, err := strconv.ParseUint(hex, 16, 31)
		if err != nil {
			return false
		}
		if spelling, s.at = `\u`+hex, s.at+digits; letter != "u" {
			spelling = escape(string(rune(code)))
		}
		return true
	})
	return spelling
}

// escape returns text as it stands within a JSON string.
func escape(text string) string {
	var out strings.Builder
	for _, c := range []byte(text) {
		if i := strings.IndexByte("\"\\\n\r\t", c); i >= 0 {
			out.WriteString(`\` + `"\nrt`[i:i+1])
		} else if c < ' ' {
			fmt.Fprintf(&out, `\u%04x`, c)
		} else {
			out.WriteByte(c)
		}
	}
	return out.String()
}

// jsonWord translates Python's constants.
func jsonWord(word string) string {
	switch word {
	case "True", "False":
		return strings.ToLower(word)
	case "None":
		return "null"
	}
	return word
}

func isIn(set string, c byte) bool { return strings.IndexByte(set, c) >= 0 }

func isWordByte(c byte) bool {
	return 'a' <= c|0x20 && c|0x20 <= 'z' || '0' <= c && c <= '9' || isIn("+-._", c)
}
