# Called by shardguard/installer, which generates $(OUT)/paths.h, the bundle and bindings.c, and finds the flags.

CFLAGS ?= -O2 -g
WARNINGS := -Wall -Wextra -Wshadow -Wformat=2 $(WERROR)
HARDENING := -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -fstack-protector-strong -Wl,-z,relro,-z,noexecstack
SHARED = $(CC) -std=gnu11 -shared -fPIC $(HARDENING) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@

# What both the plugin and the agent's warm-policy need for a policy process.
POLICY := policy.c system.c
PLUGIN := plugin.c client.c private.c slurmd.c stepd.c task.c config.c handoff.c node_dir.c option.c $(POLICY)

all: $(OUT)/spank_shardguard.so $(OUT)/policy.so $(OUT)/_shardguard_slurm.abi3.so $(OUT)/warm-policy

# Slurm's symbols come from the program that loads these, so neither links to libslurm.
$(OUT)/spank_shardguard.so: $(PLUGIN) $(wildcard *.h) exports.map $(OUT)/paths.h
	$(SHARED) $(WARNINGS) -D_GNU_SOURCE -include $(OUT)/paths.h $(SLURM_CFLAGS) $(PLUGIN) \
		-Wl,--version-script=exports.map -ldl

$(OUT)/warm-policy: warm.c $(POLICY) $(wildcard *.h) $(OUT)/paths.h
	$(CC) -std=gnu11 -pie -fPIE $(HARDENING) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ $(WARNINGS) -D_GNU_SOURCE \
		-include $(OUT)/paths.h warm.c $(POLICY) -Wl,-z,now -ldl

$(OUT)/_shardguard_slurm.abi3.so: $(OUT)/bindings.c bindings.h $(OUT)/paths.h
	$(SHARED) -Werror=implicit-function-declaration -I. $(PYTHON_CFLAGS) $(SLURM_CFLAGS) $<

$(OUT)/policy.so: embed.c policy.h $(OUT)/paths.h $(OUT)/bundle.bin
	$(SHARED) $(WARNINGS) -fvisibility=hidden -include $(OUT)/paths.h -Wa,-I$(OUT) $(PYTHON_CFLAGS) $< \
		$(PYTHON_LIBS)
