// Command belay runs language models on a platform plugin.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/belay-engine/belay/cmd/belay/internal/vllmargs"
	"github.com/belay-engine/belay/cpu"
	"github.com/belay-engine/belay/internal/buildinfo"
	"github.com/belay-engine/belay/plugin/client"
	"github.com/belay-engine/belay/plugin/server"
)

const (
	defaultModel = "HuggingFaceTB/SmolLM2-135M-Instruct"
	// cpuPluginArg makes this program the CPU plugin.
	cpuPluginArg = "platform-cpu"

	exitFailure     = 1
	exitUsage       = 2
	exitInterrupted = 130
)

// console is a command's standard streams.
type console struct {
	in       io.Reader
	out, err io.Writer
	// ignoredFlags awaits the command's log, whose form the flags decide.
	ignoredFlags []string
}

func main() {
	if len(os.Args) > 1 && os.Args[1] == cpuPluginArg {
		os.Args = append(os.Args[:1], os.Args[2:]...)
		server.Main(cpu.New(buildinfo.Version()))
	}
	// A closed pipe then gives a write error, and the plugin a clean shutdown.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	os.Exit(run(os.Args[1:], console{in: os.Stdin, out: os.Stdout, err: os.Stderr}))
}

func run(args []string, con console) int {
	if len(args) == 0 {
		args = []string{"--help"}
	}
	parser, err := newParser(&commands{}, con)
	if err != nil {
		return con.fail(err, exitFailure)
	}
	if args, con.ignoredFlags, err = vllmargs.Rewrite(parser, args); err != nil {
		return con.fail(err, exitUsage)
	}
	command, err := parser.Parse(args)
	if err != nil {
		return con.fail(fmt.Errorf("%w (see belay --help)", err), exitUsage)
	}
	switch err := command.Run(con); {
	case err == nil, errors.Is(err, syscall.EPIPE):
		return 0
	case errors.Is(err, context.Canceled):
		return exitInterrupted
	default:
		return con.fail(err, exitFailure)
	}
}

func newParser(target *commands, con console) (*kong.Kong, error) {
	return kong.New(target,
		kong.Name("belay"),
		kong.Description("An LLM inference engine whose hardware back ends are plugins."),
		kong.Vars{"default_model": defaultModel, "version": versionLine()},
		parserNames(),
		kong.Writers(con.out, con.err),
		kong.WithHyphenPrefixedParameters(true),
	)
}

// fail prints err as one line, and returns status.
func (c console) fail(err error, status int) int {
	c.note("belay: %s", strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n", "; "))
	return status
}

// note prints a line on standard error, whose failure there is nowhere to report.
func (c console) note(format string, args ...any) {
	_, _ = fmt.Fprintf(c.err, format+"\n", args...)
}

// untilSignal returns a context that Ctrl-C or SIGTERM ends.
func untilSignal() (context.Context, context.CancelFunc) {
	return signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
}

type versionCmd struct{}

func (versionCmd) Run(con console) error {
	_, err := fmt.Fprintln(con.out, versionLine())
	return err
}

func versionLine() string {
	return fmt.Sprintf("belay %s (%s %s/%s, host API revisions %s)",
		buildinfo.Version(), runtime.Version(), runtime.GOOS, runtime.GOARCH, join(client.Revisions()))
}

// join lists values with commas.
func join[T any](values []T) string {
	words := make([]string, len(values))
	for i, v := range values {
		words[i] = fmt.Sprint(v)
	}
	return strings.Join(words, ", ")
}
