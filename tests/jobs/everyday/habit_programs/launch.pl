# Prints the two variables, and starts the probe in each of Perl's ways.
$| = 1;
print "perl: ", join(" ", map { $ENV{$_} // "undef" } qw(LD_PRELOAD PYTHONPATH)), "\n";
system("./probe.py");
$ENV{PYTHONPATH} ||= "/own";
print `./probe.py; true`;
%ENV = (LD_PRELOAD => "./libown.so");
exec("./probe.py");
