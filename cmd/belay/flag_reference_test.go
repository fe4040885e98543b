package main

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cmd/belay/internal/vllmargs"
)

var updateFlagReference = flag.Bool("update-flags", false, "rewrite the tables of docs/flags.md")

const (
	flagReference = "../../docs/flags.md"
	tablesMarker  = "<!-- The rest is written by: go test ./cmd/belay -run TestTheFlagReference -update-flags -->\n"
)

func TestTheFlagReferenceMatchesTheParser(t *testing.T) {
	parser, err := newParser(&commands{}, console{})
	require.NoError(t, err)
	page, err := os.ReadFile(flagReference)
	require.NoError(t, err)
	head, tables, found := strings.Cut(string(page), tablesMarker)
	require.True(t, found)

	want := ownFlagTables(parser.Model) + vllmFlagTables()
	if *updateFlagReference {
		require.NoError(t, os.WriteFile(flagReference, []byte(head+tablesMarker+want), 0o644))
		return
	}
	assert.Equal(t, want, tables, tablesMarker)
}

// ownFlagTables gives each command a table, but for the flags that three or
// more have in common, which get a table for each such set of commands.
func ownFlagTables(app *kong.Application) string {
	const header = "| Flag | Meaning |\n|---|---|\n"
	users, commands := map[string][]string{}, app.Leaves(true)
	var rows []string
	for _, command := range commands {
		for _, f := range command.Flags {
			if row := flagRow(f); !f.Hidden {
				if users[row] = append(users[row], "`"+command.Path()+"`"); len(users[row]) == 1 {
					rows = append(rows, row)
				}
			}
		}
	}

	var text strings.Builder
	for _, command := range commands {
		usage := "belay " + command.Path()
		for _, arg := range command.Positional {
			usage += " " + strings.ToUpper(arg.Summary())
		}
		fmt.Fprintf(&text, "\n## %s\n\n`%s`: %s\n", command.Path(), usage, command.Help)
		opening := "\n" + header
		for _, f := range command.Flags {
			if row := flagRow(f); !f.Hidden && len(users[row]) < 3 {
				text.WriteString(opening + row)
				opening = ""
			}
		}
	}
	shared := map[string]string{}
	for _, row := range rows {
		if len(users[row]) >= 3 {
			shared[strings.Join(users[row], ", ")] += row
		}
	}
	text.WriteString("\n## Shared flags\n")
	for _, names := range slices.Sorted(maps.Keys(shared)) {
		fmt.Fprintf(&text, "\nFor %s:\n\n%s%s", names, header, shared[names])
	}
	return text.String()
}

func flagRow(f *kong.Flag) string {
	summary := f.String()
	if f.Tag.Negatable != "" {
		summary = strings.Replace(summary, "--", "--[no-]", 1)
	}
	if f.Tag.Get("nargs") == "+" && !strings.HasSuffix(summary, "...") {
		summary += "..."
	}
	help := strings.NewReplacer("|", `\|`, "<", `\<`).Replace(kong.DefaultHelpValueFormatter(f.Value))
	return fmt.Sprintf("| `%s` | %s |\n", strings.ReplaceAll(summary, "|", `\|`), help)
}

func vllmFlagTables() string {
	short := map[string]string{}
	for spelling, name := range vllmargs.ShortNames() {
		short[name] = ", `" + spelling + "`"
	}
	ignored := "\n## Flags of vLLM that are ignored\n\nOne warning lists those that were given.\n\n| Why | Flags |\n|---|---|\n"
	refused := "\n## Flags of vLLM that are refused\n\nA value in brackets asks for nothing and is accepted, as are `--no-` forms, `None` and `{}`.\n\n" +
		"| Belay has no | Flags | Instead |\n|---|---|---|\n"
	for _, feature := range vllmargs.Table() {
		var names []string
		for _, f := range feature.Flags {
			name := "`--" + f.Name + "`" + short[f.Name]
			if len(f.Neutral) > 0 {
				name += " (" + strings.Join(f.Neutral, ", ") + ")"
			}
			names = append(names, name)
		}
		if feature.Name == "" {
			ignored += fmt.Sprintf("| %s | %s |\n", feature.Advice, strings.Join(names, ", "))
		} else {
			refused += fmt.Sprintf("| %s | %s | %s |\n", feature.Name, strings.Join(names, ", "), feature.Advice)
		}
	}
	return ignored + refused
}
