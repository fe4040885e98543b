package main

type commands struct {
	Generate generateCmd `cmd:"" help:"Continue one or more prompts."`
	Chat     chatCmd     `cmd:"" help:"Hold a conversation in the terminal."`
	Plugins  pluginsCmd  `cmd:"" help:"List the platform plugins, and why any is unusable."`
	Version  versionCmd  `cmd:"" help:"Print the version."`
}
